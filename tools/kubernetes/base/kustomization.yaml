apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: ckpt
resources:
  - resources.yaml
# Each of these files goes to /etc/ckpt on the nodes.
secretGenerator:
  - name: ckpt-settings
    files:
      - tenants.json

apiVersion: v2
name: ckpt
description: Starts pods from snapshots, and continues them after an eviction
version: 0.2.0

"""PyTorch jobs that log "PID step N RESULT", the same in every run: `torch_jobs.py KIND`.

They use the GPU if there is one.
"""

import http.server
import os
import sys
import time

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# After each step. On a CPU the steps take their time from the other tests.
REST_SECONDS = 0.01 if DEVICE == "cuda" else 0.03
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"


def say(*words):
    os.write(1, f"{os.getpid()} {' '.join(map(str, words))}\n".encode())


def make_model():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True)
    layers = [
        torch.nn.Linear(64, 256),
        torch.nn.GELU(),
        torch.nn.Dropout(),
        torch.nn.Linear(256, 1),
    ]
    return torch.nn.Sequential(*layers).to(DEVICE)


def train(wrap=lambda model: model, workers=2, data_seed=0):
    """Short epochs, so that workers come and go during a save."""
    model = wrap(make_model())
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(data_seed)
    inputs = torch.randn(512, 64)
    data = torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True))
    loader = torch.utils.data.DataLoader(
        data,
        16,
        shuffle=True,
        num_workers=workers,
        pin_memory=DEVICE == "cuda",
        multiprocessing_context="fork" if workers else None,
    )
    say("ready")
    step = 0
    while True:
        for batch, target in loader:
            loss = torch.nn.functional.mse_loss(model(batch.to(DEVICE)), target.to(DEVICE))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            say("step", step, loss.item().hex())
            time.sleep(REST_SECONDS)


def distributed():
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    torch.distributed.init_process_group(
        "nccl" if DEVICE == "cuda" else "gloo", rank=0, world_size=1
    )
    train(torch.nn.parallel.DistributedDataParallel, workers=0)


def engine(connection):
    model = make_model().eval()
    connection.send("loaded")
    while True:
        prompt = torch.full((1, 64), connection.recv() / 100, device=DEVICE)
        connection.send(model(prompt).item().hex())


def serve():
    """Answers GET /N, from an engine in another process."""
    context = torch.multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    lock = context.Lock()
    context.Process(target=engine, args=[theirs]).start()
    ours.recv()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            with lock:
                ours.send(int(self.path[1:]))
                result = ours.recv()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(result.encode())

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    say("ready", server.server_port)
    server.serve_forever()


if __name__ == "__main__":
    globals()[sys.argv[1]]()

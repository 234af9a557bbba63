"""The jobs of test_everyday.py: `everyday_jobs.py KIND ARGUMENT...`.

They use the GPU if there is one.
"""

import csv
import http.server
import itertools
import json
import random
import sqlite3
import sys
import time
from pathlib import Path

import numpy
import torch

from torch_jobs import DEVICE, make_model, say


def open_database(path, journal):
    database = sqlite3.connect(path)
    database.execute(f"PRAGMA journal_mode={journal}")
    database.execute("PRAGMA synchronous=OFF")
    database.execute("CREATE TABLE steps (step INTEGER PRIMARY KEY, loss REAL)")
    return database


def train(directory, limit, pace):
    """Knows nothing of ckpt. Once the file `limit` exists, it names the last epoch."""
    from torch.utils.tensorboard import SummaryWriter

    directory, limit = Path(directory), Path(limit)
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters())
    inputs = torch.randn(1024, 64)
    data = torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True))
    loader = torch.utils.data.DataLoader(
        data, 16, shuffle=True, num_workers=2, pin_memory=DEVICE == "cuda"
    )
    board = SummaryWriter(str(directory / "board"), flush_secs=1)
    table = (directory / "losses.csv").open("w", buffering=1, newline="")
    databases = [open_database(directory / f"{name}.db", name) for name in ("delete", "wal")]

    step, last_epoch = 0, None
    for epoch in itertools.count(1):
        for batch, target in loader:
            loss = torch.nn.functional.mse_loss(model(batch.to(DEVICE)), target.to(DEVICE))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            board.add_scalar("loss", loss.item(), step)
            csv.writer(table).writerow([step, loss.item()])
            for database in databases:
                with database:
                    database.execute("INSERT INTO steps VALUES (?, ?)", (step, loss.item()))
            say("ready" if step == 1 else "step", epoch, DEVICE)
            time.sleep(float(pace))
        torch.save(model.state_dict(), directory / f"epoch-{epoch}.pt")
        (directory / f"epoch-{epoch - 1}.pt").unlink(missing_ok=True)
        if last_epoch is None and limit.exists():
            last_epoch = int(limit.read_text())
        if epoch == last_epoch:
            break

    weights = torch.nn.utils.parameters_to_vector(model.parameters())
    (directory / "weights").write_bytes(weights.detach().cpu().numpy().tobytes())
    for output in (board, table, *databases):
        output.close()
    say("done")


def serve():
    """Answers with its identity, and a sample from each generator."""
    import ckpt

    random.seed(0)
    numpy.random.seed(0)
    model = make_model().eval()
    identity = {"replica": "original"}
    ckpt.on_restore(ckpt.reseed)

    @ckpt.on_restore
    def take_identity():
        identity["replica"] = ckpt.values()["REPLICA"]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            with ckpt.no_snapshot():
                samples = {
                    "random": random.random(),
                    "numpy": numpy.random.random(),
                    "torch": model(torch.randn(1, 64, device=DEVICE)).item(),
                }
                answer = identity | {"generation": ckpt.generation(), "samples": samples}
                self.send_response(200)
                self.end_headers()
                self.wfile.write(json.dumps(answer).encode())

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    say("ready", server.server_port)
    server.serve_forever()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])

"""The peer of `shoal serve`: FastAPI and uvicorn around ONNX Runtime, with no cost to spare.

    python -m benchmarks.fastapi_server MODEL THREADS [TOKENIZER]

Its handlers run on the event loop, validate nothing, and use the same parsers as shoal's.
"""

import socket
import sys

import msgspec
import numpy as np
import onnxruntime
import uvicorn
from fastapi import FastAPI, Request, Response
from tokenizers import Tokenizer


def application(model: str, threads: int, tokenizer_file: str | None = None) -> FastAPI:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    session, app = onnxruntime.InferenceSession(model, options), FastAPI(openapi_url=None)
    tokenizer = tokenizer_file and unpadded(tokenizer_file)

    async def predict(request: Request) -> Response:
        rows = [list(row.values()) for row in msgspec.json.decode(await request.body())]
        labels, chances = session.run(None, {"x": np.array(rows, np.float32)})
        pairs = zip(labels.tolist(), chances.tolist(), strict=True)
        return reply(rows=[{"label": label, "probabilities": own} for label, own in pairs])

    async def embed(request: Request) -> Response:
        vector = embedding(session, tokenizer, msgspec.json.decode(await request.body())["input"])
        return reply(data=[{"object": "embedding", "index": 0, "embedding": vector.tolist()}])

    app.post("/v1/embeddings" if tokenizer else "/models/trees/predict")(
        embed if tokenizer else predict
    )
    return app


def unpadded(file: str) -> Tokenizer:
    from shoal.tasks.text.tokens.tokenizer import build

    with open(file, encoding="utf-8") as content:
        return build(content.read())


def embedding(session: onnxruntime.InferenceSession, tokenizer: Tokenizer, text: str) -> np.ndarray:
    ids = np.array([tokenizer.encode(text).ids])
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    mean = session.run(None, feed)[0][0].mean(axis=0)
    return mean / np.sqrt(np.square(mean).sum())


def reply(**content: object) -> Response:
    return Response(msgspec.json.encode(content), media_type="application/json")


if __name__ == "__main__":
    app = application(sys.argv[1], int(sys.argv[2]), *sys.argv[3:])
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"listening on http://127.0.0.1:{listener.getsockname()[1]}\nready: ", file=sys.stderr)
    settings = {"loop": "uvloop", "http": "httptools", "log_level": "error", "access_log": False}
    config = uvicorn.Config(app, **settings, proxy_headers=False, timeout_keep_alive=600)
    uvicorn.Server(config).run([listener])

"""sentence-transformers behind the HTTP stack that `jaxformers serve` uses: one `encode` for each request."""

import argparse
import asyncio
import base64
from concurrent.futures import ThreadPoolExecutor

import torch
import uvicorn
from pydantic import BaseModel
from sentence_transformers import SentenceTransformer
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from benchmarks.engines import THREADS


class Body(BaseModel):
    input: str


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--workers", type=int, help="requests at once, which share the cores")
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    args = parser.parse_args()
    torch.set_num_threads(max(THREADS // args.workers, 1))
    model, workers = SentenceTransformer(args.model, device="cpu"), ThreadPoolExecutor(args.workers)

    async def embeddings(request: Request) -> Response:
        body = Body.model_validate_json(await request.body())
        vector = await asyncio.get_running_loop().run_in_executor(workers, model.encode, body.input)
        return JSONResponse({"data": [{"embedding": base64.b64encode(vector.tobytes()).decode()}]})

    routes = [Route("/v1/embeddings", embeddings, methods=["POST"]), Route("/health", Response())]
    uvicorn.run(Starlette(routes=routes), host=args.host, port=args.port, log_level="warning", access_log=False)


if __name__ == "__main__":
    main()

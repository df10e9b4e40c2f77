"""Embeds a corpus on several hosts. Start it on each, with that host's own --index.

python examples/several_hosts.py corpus.txt vectors.npy --coordinator host0:1234 --hosts 2 --index 0
"""

import argparse
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils

import jaxformers as jf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="One text a line. Every host needs a copy.")
    parser.add_argument("output", type=Path, help="The .npy file that host 0 writes.")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--coordinator", required=True, help="Host 0's address and a free port.")
    parser.add_argument("--hosts", type=int, required=True)
    parser.add_argument("--index", type=int, required=True)
    arguments = parser.parse_args()

    jax.distributed.initialize(
        arguments.coordinator,
        arguments.hosts,
        arguments.index,
        cluster_detection_method="deactivate",
        # Without this the coordinator listens on every interface.
        coordinator_bind_address=arguments.coordinator,
        # A host that dies stops the others after this long, where they would otherwise wait for it.
        heartbeat_timeout_seconds=10,
    )
    local_mesh = jax.sharding.Mesh(jax.local_devices(), "data")
    print(f"Host {arguments.index} has joined.", flush=True)

    texts = arguments.corpus.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
    share = -(-len(texts) // arguments.hosts)
    mine = jf.Embedder(arguments.model, mesh=local_mesh).embed(texts[arguments.index * share :][:share])

    # Every host must contribute the same shape, so a short last part is padded, and cut again after.
    vectors = multihost_utils.process_allgather(np.pad(mine, ((0, share - len(mine)), (0, 0))), tiled=True)
    if arguments.index == 0:
        np.save(arguments.output, vectors[: len(texts)])


if __name__ == "__main__":
    main()

"""A regression whose observations are spread over two processes.

    python examples/sharded.py

starts both on this machine. Each reads only its own rows, and both get the log density and the
gradient of the whole data set. On a cluster, start `main` once on each host instead.
"""

import argparse
import json
import socket
import subprocess
import sys

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import jaxlinker as jl

PROCESSES, ROWS, GROUPS = 2, 1000, 3
POINT = np.array([0.5, -0.5, 1.0])


def read_share(rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the group labels and the observations of one process, as if from its own file."""
    rng = np.random.default_rng(rank)
    groups = rng.integers(GROUPS, size=ROWS // PROCESSES)
    return groups, rng.normal(groups - 1.0)


def log_density() -> jl.Function:
    """Return the model: a normal mean for each group, with a normal prior."""
    means = jl.tensor("means", "float64", (GROUPS,))
    groups, y = jl.tensor("groups", "int64", (None,)), jl.tensor("y", "float64", (None,))
    return jl.function(
        [means, groups, y], -0.5 * (((y - means[groups]) ** 2).sum() + means @ means)
    )


def main(coordinator: str, rank: int) -> dict[str, object]:
    """Do the part of one process, and return what it saw."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    jax.distributed.initialize(
        coordinator,
        PROCESSES,
        rank,
        coordinator_bind_address=coordinator,
        cluster_detection_method="deactivate",
    )
    mesh = jax.sharding.Mesh(jax.devices(), ("rows",))
    by_row = NamedSharding(mesh, PartitionSpec("rows"))
    labels, observed = read_share(rank)
    groups, y = (jax.make_array_from_process_local_data(by_row, x) for x in (labels, observed))

    f = log_density()
    report: dict[str, object] = {
        "rank": rank,
        "rows held": sum(len(shard.data) for shard in y.addressable_shards),
        "logp": float(f(POINT, groups, y)),
        "gradient": np.asarray(jax.jit(jax.grad(f.jax_fn))(POINT, groups, y)).tolist(),
    }

    # Only the last process has a bad label, and every process hears of it.
    labels = np.where(rank == PROCESSES - 1, 7, labels)
    try:
        f(POINT, jax.make_array_from_process_local_data(by_row, labels), y)
    except IndexError as error:
        report["bad label"] = str(error).splitlines()[0]
    return report


def launch() -> None:
    """Start every process on this machine, and print their reports."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, __file__, "--coordinator", coordinator, "--rank"]
    workers = [
        subprocess.Popen([*command, str(rank)], stdout=subprocess.PIPE, text=True)
        for rank in range(PROCESSES)
    ]
    try:
        for worker in workers:
            output, _ = worker.communicate(timeout=240)
            if worker.returncode:
                sys.exit(worker.returncode)
            print(output.splitlines()[-1])
    finally:
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--coordinator", metavar="HOST:PORT")
    parser.add_argument("--rank", type=int, default=0)
    options = parser.parse_args()
    if options.coordinator is None:
        launch()
    else:
        print(json.dumps(main(options.coordinator, options.rank)))

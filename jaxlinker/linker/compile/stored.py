"""Compiling a lowered function, unless its executable is in the disk cache."""

from __future__ import annotations

import hashlib
import time
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable

from jaxlinker.linker import upstream
from jaxlinker.linker.cache import folder
from jaxlinker.linker.cache.machine import compiler_facts
from jaxlinker.linker.compile.labels import recall, remember
from jaxlinker.linker.compile.process import require_memory
from jaxlinker.linker.compile.waiting import interruptibly


def compile_lowered(
    lowered: jax.stages.Lowered, label: str | None = None, notes: object = None
) -> jax.stages.Compiled:
    """Return ``lowered.compile()``, from the disk if it is there.

    With a `label`, `find_labelled` can return it and the `notes`, if it is for one device.
    """
    key, found = None, None
    with folder.harmless():
        key, devices = _key_and_devices(lowered)
        if key and len(devices) == 1:
            trees, where = (lowered.in_tree, lowered.out_tree), (devices[0].platform, devices[0].id)
            remember(label, (key, trees, where, notes))
        if key is not None and (code := folder.read(key, "xla")) is not None:
            loaded = serialize_executable.deserialize_and_load(
                code, lowered.in_tree, lowered.out_tree, devices[0].client, devices
            )
            found = upstream.with_types_of(lowered, loaded)
    if found is not None:
        require_memory(found)  # The process that wrote it may have had more.
        return found
    upstream.fix_precision_of_callbacks(lowered)
    started = time.perf_counter()
    compiled = interruptibly(lowered.compile)
    worth_keeping = time.perf_counter() - started >= folder.MIN_SECONDS
    require_memory(compiled)
    # What JAX has loaded from its own cache would be written without its kernels.
    if key is not None and worth_keeping and not upstream.jax_cache_is_open():
        with folder.harmless():
            folder.write(key, "xla", serialize_executable.serialize(compiled)[0])
    return compiled


def find_labelled(
    label: str | None, device: jax.Device | None
) -> tuple[jax.stages.Compiled, Any] | None:
    """Return an executable and its notes. `device` is for one that JAX does not list."""
    found = None
    with folder.harmless():
        if entry := recall(label):
            key, (ins, outs), (platform, number), notes = entry
            device = device or next(d for d in jax.devices(platform) if d.id == number)
            if (code := folder.read(key, "xla")) is not None:
                loaded = serialize_executable.deserialize_and_load(
                    code, ins, outs, device.client, [device]
                )
                found = upstream.with_fresh_types(loaded), notes
    if found is not None:
        require_memory(found[0])
    return found


def _key_and_devices(lowered: jax.stages.Lowered) -> tuple[str | None, list[jax.Device]]:
    """Return a lowered function's cache key, or None if it cannot be cached, and its devices."""
    is_off = jax.config.values["jax_compilation_cache_dir"] or folder.directory() is None
    if is_off or (rest := upstream.beyond_text(lowered)) is None:
        return None, []
    devices, constants, arguments = rest
    # Processes must compile in step, which they do not if only some find a file.
    shared = len({device.process_index for device in devices}) > 1
    if shared or sum(constant.nbytes for constant in constants) > folder.FOLDER_BYTES:
        return None, []
    facts = (
        compiler_facts(),
        [(d.id, d.device_kind, d.client.platform_version) for d in devices],
        [jax.enable_x64.value, lowered.args_info, lowered.out_info, arguments],
    )
    digest = hashlib.sha256(f"{facts}{lowered.as_text()}".encode())
    for constant in constants:
        digest.update(np.asarray(constant).tobytes())
    return digest.hexdigest(), devices

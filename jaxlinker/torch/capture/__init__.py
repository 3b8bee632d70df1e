"""From a module to a functional ExportedProgram.

``torch.export`` records operators, and drops custom backward passes, checkpoints, seeds and writes
to ``.data``. forward.py watches the forward pass for those, and leaves operators of marks.py in the
graph, which are translated like any other. What cannot be carried makes the call or its derivative
raise.

An export also takes for constants the Python values that the code reads. snapshot.py finds them,
versions.py compares them before each call, and side_effects.py refuses a pass that leaves something
for the next. What these miss is left to torch/audit/, which compares each program's first call with
eager. Prefer that audit, and refusing, to more emulation of eager.
"""

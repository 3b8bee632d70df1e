"""Run PyTorch's OpInfo database through ``torch.export`` and jaxlinker, against eager PyTorch.

    python -m tests.torch_.translate.opinfo [PATTERN ...] [--samples N]
        [--dtypes float32,int64] [--grad] [--backend]

An entry agrees if every sample that exports gives eager's structure, shapes, dtypes and values.
The command fails on a wrong answer, on an error that opinfo_gaps.py does not list, and on a listed
entry that no longer raises. --backend uses ``torch.compile`` in the place of export. With it, and
with --grad, a listed entry may pass.
"""

import argparse
import collections
import contextlib
import fnmatch
import gc
import io
import logging
import sys
import warnings

import jax
import numpy as np
import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils import _pytree as pytree

import jaxlinker.torch
from jaxlinker.torch.run.tensors import to_numpy
from tests.torch_.translate.opinfo_gaps import GAPS, UNDEFINED, UNIQUE_FORMS

# From best to worst. An entry gets the worst verdict of its samples.
VERDICTS = NO_SAMPLE, NO_EXPORT, AGREES, RAISES, WRONG = (
    "no sample",
    "no export",
    "agrees",
    "raises",
    "WRONG",
)
UNUSED = {"allow_unused": True, "materialize_grads": True}
TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 1e-4, torch.float64: 1e-8}


def name_of(entry):
    return ".".join(filter(None, [entry.name, entry.variant_test_name]))


class Case:
    """One sample of an entry, as a function of its tensors, and what eager PyTorch makes of it."""

    def __init__(self, entry, label, sample, grad):
        self.entry, self.label, self.sample, self.grad = entry, label, sample, grad
        self.leaves, self.spec = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
        self.tensors = [x.detach() for x in self.leaves if isinstance(x, torch.Tensor)]
        before = torch.get_rng_state()
        self.inputs = [x.requires_grad_(grad and x.is_floating_point()) for x in self.copies()]
        self.expected = self(self.inputs)
        is_random = not torch.equal(before, torch.get_rng_state())
        self.has_values = not is_random and name_of(entry) not in UNDEFINED

    def copies(self):
        return [x.clone() for x in self.tensors]

    def __call__(self, tensors):
        rest = iter(tensors)
        leaves = [next(rest) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        args, kwargs = self.spec.unflatten(leaves)
        result = self.entry(*args, **kwargs)
        return self.sample.output_process_fn_grad(result) if self.grad else result

    def check(self, found):
        found, expected = pytree.tree_leaves(found), pytree.tree_leaves(self.expected)
        assert len(found) == len(expected), f"{len(found)} outputs, expected {len(expected)}"
        found = [to_torch(x, like) for x, like in zip(found, expected)]
        if self.has_values:
            unique_form = UNIQUE_FORMS.get(name_of(self.entry), lambda sample, *outputs: outputs)
            if not self.grad:
                found, expected = (unique_form(self.sample, *y) for y in (found, expected))
            for x, like in zip(found, expected):
                assert_close(x, like)

    def check_gradient(self, compiled):
        outputs = pytree.tree_leaves(self.expected)
        weights = {
            i: torch.randn_like(y)
            for i, y in enumerate(outputs)
            if isinstance(y, torch.Tensor) and y.requires_grad and y.is_floating_point()
        }
        moving = [i for i, x in enumerate(self.inputs) if x.requires_grad]
        if not (weights and self.has_values):
            return
        score = sum((outputs[i] * weight).sum() for i, weight in weights.items())
        try:
            expected = torch.autograd.grad(
                score, [self.inputs[i] for i in moving], allow_unused=True
            )
        except RuntimeError:  # Autograd has no formula for one of the arguments.
            return
        arrays = [x.numpy() for x in self.tensors]

        def jax_score(values):
            given = dict(zip(moving, values))
            ys = pytree.tree_leaves(
                compiled.jax_fn([[given.get(i, x) for i, x in enumerate(arrays)]])
            )
            return sum((ys[i] * to_numpy(weight)).sum() for i, weight in weights.items())

        with jax.enable_x64(True):
            found = jax.jit(jax.grad(jax_score))([arrays[i] for i in moving])
        for x, like in zip(found, expected):
            if like is not None:
                # Where autograd has no finite answer, any will do.
                like = like.to_dense()
                assert_close(to_torch(x, like).where(like.isfinite(), like), like, 10)


def to_torch(x, like):
    """Return one of our outputs in PyTorch, having checked its shape and dtype."""
    if not isinstance(like, torch.Tensor):
        return x.item() if isinstance(x, jax.Array) else x
    found = f"{x.dtype}{list(x.shape)}".removeprefix("torch.")
    expected = f"{like.dtype}{list(like.shape)}".removeprefix("torch.")
    assert found == expected, f"got {found}, expected {expected}"
    if isinstance(x, torch.Tensor):
        return x.detach()
    return torch.tensor(np.array(x, "float32" if x.dtype == "bfloat16" else None), dtype=like.dtype)


def assert_close(found, expected, slack=1):
    if not isinstance(expected, torch.Tensor):
        assert found == expected, f"got {found}, expected {expected}"
        return
    tolerance = slack * TOLERANCES.get(expected.dtype.to_real(), 0)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


class Batch(torch.nn.Module):
    """Several cases in one program, since exporting and compiling cost most for the first node."""

    def __init__(self, cases):
        super().__init__()
        self.cases = cases

    def forward(self, inputs):
        return [case(tensors) for case, tensors in zip(self.cases, inputs)]


def describe(cases, error):
    text = " ".join(str(error).split())
    return f"{cases[0].label}: {type(error).__name__}: {text[:240]}"


def judge(cases):
    """Return the verdict on each case, and the reason for it."""
    verdict = NO_EXPORT
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # A failed export prints its graph.
            program = torch.export.export(Batch(cases), ([case.copies() for case in cases],))
        verdict = RAISES
        compiled = jaxlinker.torch.compile(program)
        results = compiled([case.copies() for case in cases])
    except Exception as error:
        if len(cases) == 1:
            return [(verdict, describe(cases, error))]
        return [row for case in cases for row in judge([case])]
    rows = []
    for case, result in zip(cases, results):
        try:
            case.check(result)
            if case.grad:
                case.check_gradient(compiled)
            rows.append((AGREES, ""))
        except Exception as error:
            rows.append(
                (WRONG if isinstance(error, AssertionError) else RAISES, describe([case], error))
            )
    return rows


def through_backend(case, backend):
    """Compare a case under ``torch.compile`` with eager PyTorch."""
    torch.compiler.reset()
    inputs = [x.requires_grad_(y.requires_grad) for x, y in zip(case.copies(), case.inputs)]
    results = torch.compile(case, backend=backend)(inputs)
    case.check(results)
    pairs = zip(*map(pytree.tree_leaves, (results, case.expected)))
    pairs = [(y, z) for y, z in pairs if getattr(z, "requires_grad", False) and case.has_values]
    for y, z in pairs[:1]:
        weight = torch.ones_like(z) + torch.arange(z.numel()).view(z.shape).sin()
        found, expected = (
            torch.autograd.grad(end, [x for x in xs if x.requires_grad], weight, True, **UNUSED)
            for end, xs in ((y, inputs), (z, case.inputs))
        )
        for x, like in zip(found, expected):
            assert_close(x.where(like.isfinite(), like), like, 10)


def judge_backend(case):
    """What fails under PyTorch's "aot_eager" backend too counts as not exported."""
    try:
        through_backend(case, "jaxlinker")
    except Exception as error:
        reason = describe([case], error)
        try:
            through_backend(case, "aot_eager")
        except Exception:
            return NO_EXPORT, reason
        return WRONG if isinstance(error, AssertionError) else RAISES, reason
    return AGREES, ""


def cases_of(entry, dtype, options):
    """Return cases that are spread over all the samples that an entry has."""
    if dtype not in entry.supported_dtypes("cpu") or (options.grad and not entry.supports_autograd):
        return []
    torch.manual_seed(options.seed)
    samples = list(entry.sample_inputs("cpu", dtype, set_seed=False))
    rng, cases = np.random.default_rng(options.seed), []
    for part in np.array_split(np.arange(len(samples)), options.samples):
        for number in rng.choice(part, min(len(part), 1)):
            try:
                cases.append(Case(entry, f"{dtype} sample {number}", samples[number], options.grad))
            except Exception:  # It needs a GPU, or autograd refuses its arguments.
                continue
    return cases


def run(entry, dtypes, options):
    cases = [case for dtype in dtypes for case in cases_of(entry, dtype, options)]
    if options.backend:
        return list(map(judge_backend, cases))
    batches = [[case] for case in cases] if options.grad else [cases] if cases else []
    return [row for batch in batches for row in judge(batch)]


def parse():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=["*"], help="names, such as 'linalg.*'")
    parser.add_argument("--samples", type=int, default=4, help="for each entry and dtype")
    parser.add_argument("--dtypes", default="float32,int64")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--grad", action="store_true", help="also compare with autograd")
    parser.add_argument("--backend", action="store_true", help="go through torch.compile")
    return parser.parse_args()


def main():
    options = parse()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    # Random entries reseed PyTorch around each call, which hides that they draw.
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    dtypes = [getattr(torch, name) for name in options.dtypes.split(",")]
    gc.freeze()  # The database is large, and every collection would walk it.
    totals, samples, faults = collections.Counter(), 0, []
    for entry in sorted(database.op_db, key=name_of):
        name = name_of(entry)
        if not any(fnmatch.fnmatchcase(name, pattern) for pattern in options.patterns):
            continue
        rows = run(entry, dtypes, options)
        worst = max(rows, key=lambda row: VERDICTS.index(row[0]), default=(NO_SAMPLE, ""))
        verdict, reason = worst
        totals[verdict] += 1
        samples += sum(row[0] == AGREES for row in rows)
        has_closed = verdict == AGREES and name in GAPS and not (options.backend or options.grad)
        if verdict == WRONG or has_closed or (verdict == RAISES and name not in GAPS):
            faults.append(name)
        print(f"{verdict:9} {name}", *([GAPS.get(name, reason)] if reason else []), flush=True)
        jax.clear_caches()
    exported = totals[AGREES] + totals[RAISES] + totals[WRONG]
    print(", ".join(f"{verdict}: {totals[verdict]}" for verdict in VERDICTS))
    print(f"{totals[AGREES]}/{exported} entries that export agree ({samples} samples agree)")
    if faults:
        print("Wrong, or not as the list of gaps says:", *faults)
    return 1 if faults or not totals else 0


if __name__ == "__main__":
    sys.exit(main())

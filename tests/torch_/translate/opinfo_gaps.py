"""Where the OpInfo entries cannot be compared number for number with eager PyTorch, and why."""

import torch

# Entries that export, and that jaxlinker refuses with an error for some sample.
GAPS = {
    "chalf": "JAX has no complex32",
    "masked_select": "export asserts a bound on the result that is false if the input broadcasts",
    **dict.fromkeys(
        ["sparse.mm.reduce", "sparse.sampled_addmm", "to_sparse"],
        "only dense tensors are supported",
    ),
}

# Entries that return uninitialised memory. Like random ones, they have only a shape and a dtype.
UNDEFINED = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
}


def _among_ties(position, default):
    """Any of several equal elements may be named, so compare the elements that are named."""

    def form(sample, values, indices):
        given = sample.args[position : position + 1]
        dim = given[0] if given else sample.kwargs.get("dim", default)
        if indices.ndim < sample.input.ndim:
            indices = indices.unsqueeze(dim)
        repeats = indices.sort(dim)[0].diff(dim=dim) == 0 if indices.ndim else torch.tensor(False)
        return values, sample.input.gather(dim, indices), repeats

    return form


def _singular(sample, u, s, vh):
    """Each pair of singular vectors has a free sign, and those beyond the values a free basis."""
    k = s.shape[-1]
    return s, (u[..., :k] * s[..., None, :]) @ vh[..., :k, :], u.mH @ u, vh @ vh.mH


def _eigen(sample, values, vectors):
    """Eigenvectors have a free phase, and the eigenvalues of a general matrix a free order."""
    residual = torch.linalg.solve(vectors, vectors * values[..., None, :], left=False)
    return *_spectrum(sample, values), residual, torch.linalg.vector_norm(vectors, dim=-2)


def _spectrum(sample, values):
    return [values.real.sort()[0], values.imag.sort()[0]] if values.is_complex() else [values]


# For entries with more than one right answer: a form that all right answers share.
UNIQUE_FORMS = {
    "topk": _among_ties(1, -1),
    "kthvalue": _among_ties(1, -1),
    "mode": _among_ties(0, -1),
    "svd": lambda sample, u, s, v: _singular(sample, u, s, v.mH),
    "linalg.svd": _singular,
    "linalg.eig": _eigen,
    "linalg.eigh": _eigen,
    "linalg.eigvals": _spectrum,
}

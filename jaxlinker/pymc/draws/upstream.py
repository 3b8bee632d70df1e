"""The private name of PyMC that `pm.draw` needs here, with the reason."""

from pymc.util import RandomState, _get_seeds_per_chain


def seed_of(given: RandomState) -> int | None:
    """Return the seed that `pm.draw` makes of its option, as no public function does."""
    return None if given is None else int(_get_seeds_per_chain(given, 1)[0])

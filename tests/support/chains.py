"""Access to the plans of `einsum` and `multi_dot`, whose scratch memory `tracemalloc` does not see."""

from jitgemm.operations.chain import site


def record_chains(monkeypatch):
    """Return a list that receives the `Chain` struct of each new shape."""
    chains, build_chain = [], site.build_chain

    def build_and_record(*args):
        encoded = build_chain(*args)
        chains.append(encoded.struct)
        return encoded

    monkeypatch.setattr(site, "build_chain", build_and_record)
    return chains

"""Functions in the op language that compute about `size` values, in the shapes that are hard to keep linear."""

from opkiln import lang as kl


def chain(size):
    """Its backward pass needs every value again."""

    def function(x: kl.Tensor, scale: float):
        for _ in range(size // 3):
            x = x / (x * x + scale)
        return x

    return function


def diamonds(size):
    """It has exponentially many paths."""

    def function(x: kl.Tensor, scale: float):
        for _ in range(size // 4):
            x = kl.where(x > 0, x * scale, -x)
        return x

    return function


def fan(size):
    """Many values live across a reduction."""

    def function(x: kl.Tensor, scale: float):
        terms = [kl.exp(x * n) for n in range(size // 6)]
        total = kl.sum(sum(terms))
        return sum(term * total for term in terms)

    return function


def scalars(size):
    """Values at every level: the host's, the call's and each element's."""

    def function(x: kl.Tensor, scale: float):
        total = kl.sum(x, axis=None)
        for _ in range(size // 4):
            scale = scale * 0.99
            total = total * scale
            x = x * scale + total
        return x

    return function


def reductions(size):
    def function(x: kl.Tensor, scale: float):
        return sum(kl.sum(x * n, axis=-1 if n % 2 else None) * x for n in range(size // 16))

    return function


def requirements(size):
    def function(x: kl.Tensor, scale: float):
        for n in range(size // 3):
            x = kl.require(x, x > -n, f"x is below {-n}")
        return x

    return function


GRAPHS = [chain, diamonds, fan, scalars, reductions, requirements]

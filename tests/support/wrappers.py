"""The wrappers' formulas on one flat vector, in plain torch."""

import itertools
import math
import random

import torch


def unit(v):
    return v / v.norm()


def orthogonal(v, to):
    return v - (v @ unit(to)) * unit(to)


def gsam(g, w, memory, rho, alpha):
    g0 = g(w)
    g1 = g(w + rho * unit(g0))
    return g1 - alpha * orthogonal(g0, g1)


def looksam(g, w, memory, rho, k, alpha):
    g0 = g(w)
    if memory["step"] % k:
        return g0 + alpha * g0.norm() * unit(memory["v"])
    g1 = g(w + rho * unit(g0))
    memory["v"] = orthogonal(g1, g0)
    return g1


def four_passes(g, w, rho, r):
    g0 = g(w)
    g1 = g(w + rho * unit(g0))
    g2 = g(u := w + r * unit(g1 - g0))
    return g0, g1, g2, g(u + rho * unit(g2))


def cflat(g, w, memory, rho, lamb):
    _, g1, g2, g3 = four_passes(g, w, rho, rho)
    return g1 + lamb * (g3 - g2)


def gam(g, w, memory, rho, norm_rho, grad_beta_1, grad_beta_2, grad_beta_3, grad_gamma):
    g0, g1, g2, g3 = four_passes(g, w, rho, norm_rho)
    a = grad_beta_1 * g1 + grad_beta_3 * g3
    return a - grad_gamma * orthogonal(g0 + abs(grad_beta_2) * g2, a)


def pcgrad(grads, memory, seed):
    draw, total = random.Random(f"{seed} {memory['step']}"), 0
    for index, own in enumerate(grads):
        others = grads[:index] + grads[index + 1 :]
        draw.shuffle(others)
        for other in others:
            own = orthogonal(own, other) if own @ other < 0 else own
        total = total + own
    return total


def gradvac(grads, memory, S_T, beta):
    target, cosine = memory.get("target", S_T), float(unit(grads[0]) @ unit(grads[1]))
    memory["target"] = (1 - beta) * target + beta * cosine
    if cosine >= target:
        return sum(grads)

    def turned(own, other):
        """It keeps its part across `other`, and gets the part along it that makes the angle."""
        across = orthogonal(own, other)
        return across + across.norm() / math.tan(math.acos(target)) * unit(other)

    return turned(*grads) + turned(*reversed(grads))


def cagrad(grads, memory, calpha, rescale):
    """By the definition: of the points on a ball around the mean, the best for the worst loss.

    For each set of losses that could tie for the worst, that point has a closed form.
    """
    grads = torch.stack(grads).double()
    mean, points = grads.mean(0), []
    radius = calpha * mean.norm()
    for count in range(1, len(grads) + 1):
        for first, *others in itertools.combinations(grads, count):
            centre, direction = mean, first
            if others:
                basis = torch.linalg.qr((torch.stack(others) - first).T).Q
                centre, direction = (v - basis @ (basis.T @ v) for v in (mean, first))
            if (room := radius**2 - (centre - mean).square().sum()) >= 0:
                points.append(centre + room.sqrt() * unit(direction))
    best = max(points, key=lambda point: (grads @ point).min())
    return (best / (1, 1 + calpha**2, 1 + calpha)[rescale]).float()

"""Exponentials, logarithms and the error function."""

from graph.ops.elementwise import Elementwise, unary
from graph.ops.samples import POSITIVE, between

__all__ = ["erf", "exp", "exp2", "expm1", "log", "log1p", "log2", "log10"]

exp = unary(Elementwise("exp", x="exp_grad(g, y)"))
exp2 = unary(Elementwise("exp2", x="exp2_grad(g, y)"))
expm1 = unary(Elementwise("expm1", x="expm1_grad(g, x)"))
log = unary(Elementwise("log", x="divide(g, x)"), POSITIVE)
log2 = unary(Elementwise("log2", x="log2_grad(g, x)"), POSITIVE)
log10 = unary(Elementwise("log10", x="log10_grad(g, x)"), POSITIVE)
log1p = unary(Elementwise("log1p", x="log1p_grad(g, x)"), between(-0.8, 3))
erf = unary(Elementwise("erf", x="erf_grad(g, x)"))

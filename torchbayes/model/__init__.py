"""The frozen specification of a model, and the Pyro model that it defines."""

from torchbayes.model.draws import Draws
from torchbayes.model.program import Program, build_program
from torchbayes.model.pyro_program import PyroProgram

__all__ = ["Draws", "Program", "PyroProgram", "build_program"]

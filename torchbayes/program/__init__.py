"""The frozen specification of a model, and the Pyro model that it defines."""

from torchbayes.program.draws import Draws
from torchbayes.program.program import Program, build_program
from torchbayes.program.pyro_program import PyroProgram

__all__ = ["Draws", "Program", "PyroProgram", "build_program"]

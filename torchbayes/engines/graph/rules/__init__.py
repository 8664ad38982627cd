"""What torch's operations do to slots. One that has no rule is taken apart by torch's own decompositions."""

from torchbayes.engines.graph.rules.elementwise import RULES as _ELEMENTWISE
from torchbayes.engines.graph.rules.elementwise import truncated
from torchbayes.engines.graph.rules.indexing import MOVES
from torchbayes.engines.graph.rules.indexing import RULES as _INDEXING
from torchbayes.engines.graph.rules.linear_algebra import RULES as _LINEAR_ALGEBRA
from torchbayes.engines.graph.rules.reductions import RULES as _REDUCTIONS
from torchbayes.engines.graph.rules.rule import NoRule

__all__ = ["MOVES", "RULES", "NoRule", "truncated"]

RULES = _ELEMENTWISE | _REDUCTIONS | _INDEXING | _LINEAR_ALGEBRA

"""Type aliases for the arrays that kernels accept."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type AnyArray = NDArray[Any]
type FloatArray = NDArray[np.float64]
type IndexArray = NDArray[np.int32]
type OffsetArray = NDArray[np.int32] | NDArray[np.int64]
type Int64Array = NDArray[np.int64]
type BoolArray = NDArray[np.bool_]
type LevelArray = NDArray[np.int64]
type Labelling = tuple[int, IndexArray]  # the number of groups, and the group of each state
type Window = LevelArray  # (discretizers, 2) the minimum and maximum level of each in a table
type Bracket = tuple[float, float]  # the lower and upper bound on a number

"""The statistics that stand in for old pictures: carried over to new prompts, added to, and kept few."""

from dataclasses import replace
from functools import reduce
from itertools import combinations

import numpy as np

from edge_fsdil.core.arrays import Array
from edge_fsdil.core.names import name_key
from edge_fsdil.core.statistics import DomainStatistics

MAX_RECORDS = 24
_RIDGE = 5.0  # a mean unlike every new shot is left where it is

Records = tuple[DomainStatistics, ...]


def carried_over(records: Records, before: Array, after: Array) -> Records:
    """Estimate how new prompts move the old means from how they moved the new shots, by ridge regression."""
    gram = before.T.astype(np.float64) @ before + _RIDGE * np.eye(before.shape[1])
    movement = np.linalg.solve(gram, before.T @ (after - before)).astype(np.float32)
    return tuple(replace(record, drift=record.drift + record.current_means @ movement) for record in records)


def with_record(records: Records, new: DomainStatistics) -> Records:
    """More pictures of a known domain join its sums. Past the cap, the two most alike merge."""
    kept = list(records)
    same = [index for index, record in enumerate(kept) if name_key(record.domain) == name_key(new.domain)]
    if not same:
        kept.append(new)
    else:
        kept[same[0]] = _joined(kept[same[0]], new)
    if len(kept) > MAX_RECORDS:
        centres = [record.current_means.mean(axis=0) for record in kept]
        pairs = combinations(range(MAX_RECORDS), 2)  # never the newest
        first, second = min(pairs, key=lambda pair: float(np.linalg.norm(centres[pair[0]] - centres[pair[1]])))
        kept[first] = kept[first].merged(kept.pop(second), new.version)
    return tuple(kept)


def _joined(known: DomainStatistics, new: DomainStatistics) -> DomainStatistics:
    """What was seen of the same classes through another region no longer holds."""
    if known.region != new.region:
        known = reduce(DomainStatistics.without, new.class_ids, known)
    return known.merged(new, new.version) if len(known.class_ids) else replace(new, absorbed=known.absorbed)

"""Describe a table whose rows are sharded, and check each figure against one process.

    meshfold run --ranks 3 --strict examples/table_stats.py

The table is random, with a million rows.
"""

import torch
from common import all_ranks, check, parser, say, whole
from torch.distributed.tensor import Shard, distribute_tensor

COLUMNS = 6


def describe(table):
    """It is the same code with the table sharded or not."""
    variance, mean = torch.var_mean(table, 0)
    standardized = (table - mean) / variance.sqrt()
    _, strengths, directions = torch.linalg.svd(standardized, full_matrices=False)
    keys, order = table[:, 0].sort(stable=True)
    return {
        "mean": mean,
        "variance": variance,
        "median": table.median(0).values,
        "quartiles": table.quantile(torch.tensor([0.25, 0.75], dtype=table.dtype), 0),
        "histogram": torch.histc(table[:, 1], bins=8),
        "explained variance": strengths.square() / strengths.square().sum(),
        "first component": (standardized @ directions[0]).abs(),  # its sign is open
        "running sums": table.cumsum(0),
        "sorted keys": keys,
        "sorted rows": table[order],
    }


def main(mesh, options):
    torch.manual_seed(0)
    rows = 1001 if options.tiny else 1_000_001
    table = torch.randn(rows, COLUMNS).double() @ torch.randn(COLUMNS, COLUMNS).double() + torch.arange(COLUMNS)
    figures = describe(distribute_tensor(table, mesh, [Shard(0)], src_data_rank=None))
    check(figures, describe(table), tolerance=1e-9)
    for name, values in figures.items():
        if values.numel() < rows:
            say(f"{name:19}{' '.join(f'{value:8.3g}' for value in whole(values).flatten())}")
    say(f"All figures for {rows:,} rows on {mesh.size()} ranks match one process.")


if __name__ == "__main__":
    options = parser(__doc__).parse_args()
    with all_ranks() as mesh:
        main(mesh, options)

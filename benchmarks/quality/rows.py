"""The optimizers to compare. Each takes the parameter groups and AdamW's keywords."""

from functools import partial

import shardwise as sw

REFERENCE = "adamw"
ROWS = {
    REFERENCE: sw.AdamW,
    "adamw-compact": partial(sw.AdamW, storage=sw.Storage(precision="compact")),
    "zenflow": sw.ZenFlow,
    "zenflow-no-hot": partial(sw.ZenFlow, topk_ratio=0),
}

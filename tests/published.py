"""Numbers that other projects publish, and that jaxformers must reproduce."""

# Tencent/TurboTransformers, example/cpp. First-token pooling with the tanh GELU; the first two features.
POOLED_INPUTS = {
    "rows": [[12166, 10699, 16752, 4454], [5342, 16471, 817, 16022]],
    "position_ids": [[1, 0, 0, 0], [1, 1, 1, 0]],
    "token_type_ids": [[1, 1, 1, 0], [1, 0, 0, 0]],
}
# checkpoint: [(with positions and segments, use_pooler, expected)]
POOLED_CASES = {
    "google-bert/bert-base-chinese": [
        (False, False, [[-0.9791, 0.8283], [0.3837, 0.1659]]),
        (True, False, [[-0.3760, 0.5674], [-0.2701, 0.2676]]),
        (False, True, [[0.9671, 0.9860], [0.9757, 0.9794]]),
        (True, True, [[0.9151, 0.5919], [0.9802, 0.9321]]),
    ],
    "google-bert/bert-base-uncased": [(True, True, [[-0.5503, 0.1295], [-0.5545, -0.1182]])],
}

# Tencent/Forward, test_torch_bert.h: the largest absolute error against PyTorch, at 16x50 half masked.
PRECISION_LIMITS = {"float32": 0.05, "float16": 0.1, "int8": 0.1}

# huggingface/transformers, tests/models/ctrl/test_modeling_ctrl.py.
CTRL_PROMPT = [11859, 0, 1611, 8]
CTRL_CONTINUATION = [5, 150, 26449, 2, 19, 348, 469, 3, 2595, 48, 20740, 246533, 246533, 19, 30, 5]

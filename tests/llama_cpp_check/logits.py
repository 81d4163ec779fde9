"""Runs in llama-cpp-python's own environment: MODEL TOKENS.npy LOGITS.npy."""

import sys

import llama_cpp
import numpy as np

path, tokens, output = sys.argv[1:]
exact = {"type_k": llama_cpp.GGML_TYPE_F32, "type_v": llama_cpp.GGML_TYPE_F32}
model = llama_cpp.Llama(path, n_ctx=256, logits_all=True, n_threads=2, n_threads_batch=2, **exact)
model.eval(np.load(tokens).tolist())
np.save(output, model.scores[: model.n_tokens])
model.close()

"""What the plain loops' fork server imports, so that each loop starts at once."""

import importlib
import os
import sys

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
sys.modules["torchao"] = None  # importing it initializes CUDA, which does not survive a fork
for name in ("torch._inductor.compile_fx", "transformers.models.llama.modeling_llama"):
    importlib.import_module(name)
del sys.modules["torchao"]

"""Where suites get their files. A run with the values set here is no trial."""

# Fill these in: until then, the four Llama 2 tests of pytorchxla-r2-7 fail at once, and take no TPU.
LLAMA2_TOKENIZER = ""  # gs://…/spiece.model
LLAMA2_2B_CONFIG = ""  # gs://…/2B.json

# A copy of stabilityai/stable-diffusion-2-base, which was withdrawn. Its three tests fail in the same way.
STABLE_DIFFUSION_2 = ""  # a model's name on Hugging Face

# The package index for torch. Empty means pip's own. xlml uses /whl/test/cpu on PyTorch's download site.
TORCH_INDEX = ""

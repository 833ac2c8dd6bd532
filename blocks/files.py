"""Files on Cloud Storage that suites copy. They are parameters' defaults, so a run with them is no trial."""

# Fill these in: until then, the four Llama 2 tests of pytorchxla-r2-7 fail at the start of their set-up.
LLAMA2_TOKENIZER = ""  # gs://…/spiece.model
LLAMA2_2B_CONFIG = ""  # gs://…/2B.json

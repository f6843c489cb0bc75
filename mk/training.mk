.PHONY: bench-bfloat16 bench-budget bench-convolutions bench-cores bench-finetune bench-memory bench-sampling bench-ranks bench-torch

bench-bfloat16: setup-bench ## bfloat16 beside float32 and PyTorch: decoding, a step, adapters and the loss
	$(PY) benchmarks/bfloat16.py

bench-budget: setup-bench ## Memory against time, beside torch.utils.checkpoint
	$(PY) benchmarks/budget.py

bench-convolutions: setup-bench ## Depthwise and 1x1 layers beside PyTorch; CASES="3x3s2 1x1" picks some
	$(PY) benchmarks/convolutions.py $$CASES

bench-cores: setup ## A model of a step on 16 cores, from the times of its tasks on one
	$(PY) benchmarks/cores.py

bench-finetune: setup-peers setup-examples ## A distilgpt2 step beside transformers; it downloads
	$(PY) benchmarks/finetune.py

bench-memory: setup-bench ## A tiled head, updates during backward, and large tables, beside PyTorch
	$(PY) benchmarks/saving_memory.py

bench-sampling: setup-peers setup-examples ## distilgpt2's tokens a second beside transformers; it downloads
	$(PY) benchmarks/sampling.py

bench-torch: setup-bench ## Unchanged PyTorch models beside eager mode and Inductor; it downloads
	$(PY) benchmarks/torch_models.py

bench-ranks: setup-mpi ## Two MPI ranks beside one process
	$(PY) benchmarks/ranks.py

"""The parts of train_step.py: the workloads, one file a framework, and the reports."""

"""The parts of evaluation/gpu_report.py."""

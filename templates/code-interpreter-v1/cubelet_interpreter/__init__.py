"""Serves the `run_code` calls of E2B's SDKs from Jupyter kernels, inside a sandbox."""

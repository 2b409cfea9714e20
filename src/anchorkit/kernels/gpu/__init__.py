"""The operators in Triton. `kernels.reference` says what each computes, and docs/gpu.md says how."""

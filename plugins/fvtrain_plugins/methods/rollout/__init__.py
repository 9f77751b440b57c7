"""The student's sample in DMD: its own sampler, stopped at an exit step."""

"""The backend for Slurm, by its commands and a folder that its nodes share."""

"""What a job will cost in memory and time. Imports without torch."""

"""What the tasks that follow Kaldi share: the start-up, the optimiser and dropout schedules."""

# Settings of rollout/gsm8k.py. A right answer scores 1; these are the most that a wrong one can earn.
closeness_credit: 0.3 # for a last number near the answer
finish_credit: 0.1 # for stopping before --rollout-max-response-len

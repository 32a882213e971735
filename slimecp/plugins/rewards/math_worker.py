"""The worker process of math_checker.py: one comparison per line of input, until the input closes."""

import json
import logging
import resource
import signal
import sys

_MEMORY_LIMIT_BYTES = 4 * 2**30


def main() -> None:
    verdicts, sys.stdout = sys.stdout, sys.stderr
    logging.disable(logging.WARNING)  # math-verify warns that its own time limit is off
    from math_verify import LatexExtractionConfig, parse, verify

    def equivalent(answer: str, truth: str) -> bool:
        parsed_truth, parsed_answer = (
            parse(
                f"\\boxed{{{text.strip('$')}}}", [LatexExtractionConfig(boxed_match_priority=0)], parsing_timeout=None
            )
            for text in (truth, answer)
        )
        return verify(parsed_truth, parsed_answer, timeout_seconds=None)

    equivalent(r"\frac{x}{2}", "0.5x")  # the first call builds the parser, which must not count against an answer
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_LIMIT_BYTES, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # the kernel ends the process, wherever it is
    print("ready", file=verdicts, flush=True)
    for line in sys.stdin:
        answer, truth, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_REAL, seconds)
        verdict = equivalent(answer, truth)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(bool(verdict), file=verdicts, flush=True)


if __name__ == "__main__":
    main()

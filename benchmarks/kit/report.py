"""The results of the GPU check, on the terminal and in one Markdown file."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

MAX_OUTPUT_CHARACTERS = 20_000  # of one failure in the file
SECRET_NAME = re.compile(r"TOKEN(?!IZER)|KEY|SECRET|PASS|CREDENTIAL|AUTH|COOKIE|WEBHOOK", re.IGNORECASE)
MIN_SECRET_LENGTH = 6  # shorter values are switches such as "1" or "false", which occur in any output
URL_LOGIN = re.compile(r"(?<=://)[^/\s@]+(?=@)")


@dataclass(frozen=True)
class Finding:
    """The result of one comparison."""

    name: str
    passed: bool
    detail: str  # what was measured, and what was expected


def at_most(name: str, value: float, limit: float) -> Finding:
    return Finding(name, bool(value <= limit), f"{value:.2g} (at most {limit:.2g})")


def at_least(name: str, value: float, limit: float) -> Finding:
    return Finding(name, bool(value >= limit), f"{value:.2g} (at least {limit:.2g})")


def redact(text: str) -> str:
    """Removes the logins in URLs, and the values of environment variables that are named like secrets."""
    secrets = [value for name, value in os.environ.items() if SECRET_NAME.search(name)]
    for secret in sorted(secrets, key=len, reverse=True):  # one secret may contain another
        if len(secret) >= MIN_SECRET_LENGTH:
            text = text.replace(secret, "[redacted]")
    return URL_LOGIN.sub("[redacted]", text)


class Report:
    """Prints each result and rewrites the file, so that a check that is killed still leaves a report."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.failures: list[str] = []  # the names of the checks that failed
        self._verdict = "The check has not finished."
        self._results: list[str] = []  # one line per result
        self._sections: list[str] = []
        self._outputs: list[str] = []  # what the failed checks printed
        path.parent.mkdir(parents=True, exist_ok=True)

    def add(self, finding: Finding) -> None:
        if finding.passed:
            self._add_result(f"ok   {finding.name}: {finding.detail}")
        else:
            self.fail(finding.name, finding.detail)

    def fail(self, name: str, reason: str) -> None:
        self.failures.append(name)
        self._add_result(f"FAIL {name}: {reason}")

    def skip(self, name: str, reason: str) -> None:
        self._add_result(f"skip {name}: {reason}")

    def attach_output(self, name: str, output: str) -> None:
        """Adds what a failed check printed to the file. Long output keeps its start and its end."""
        output = redact(output).strip()  # before the cut, which could split a secret
        if len(output) > MAX_OUTPUT_CHARACTERS:
            half = MAX_OUTPUT_CHARACTERS // 2
            output = f"{output[:half]}\n[...]\n{output[-half:]}"
        if output:
            self._outputs.append(f"## Output of {name}\n\n````\n{output}\n````")
            self._write()

    def add_section(self, title: str, markdown: str) -> None:
        print(redact(f"\n{title}\n{markdown}\n"), flush=True)
        self._sections.append(f"## {title}\n\n{markdown}")
        self._write()

    def finish(self) -> None:
        self._verdict = f"Failed: {'; '.join(self.failures)}" if self.failures else "Every check passed."
        self._write()
        print(f"\n{self._verdict}\nThe report is in {self.path}.")

    def _add_result(self, line: str) -> None:
        print(redact(line), flush=True)
        self._results.append(line)
        self._write()

    def _write(self) -> None:
        results = "\n".join(["## Checks", "", "```", *self._results, "```"])
        parts = ["# shardline GPU check", self._verdict, results, *self._sections, *self._outputs]
        self.path.write_text(redact("\n\n".join(parts)) + "\n", encoding="utf-8")

"""What `puffer check` reports."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Finding:
    level: str  # "error": training would fail or be wrong; "warning": it may learn badly
    topic: str  # one word: spaces, values, seeding, masks, rewards, episodes, speed, ...
    problem: str
    fix: str


@dataclass
class CheckReport:
    environment: str
    facts: dict[str, object] = field(default_factory=dict)  # shown as they are, a line each
    findings: list[Finding] = field(default_factory=list)

    def error(self, topic: str, problem: str, fix: str) -> None:
        self.findings.append(Finding("error", topic, problem, fix))

    def warning(self, topic: str, problem: str, fix: str) -> None:
        self.findings.append(Finding("warning", topic, problem, fix))

"""What a trial's report says, and what it leaves out."""

from gpulaunch.trial import steps
from gpulaunch.trial.report import FAILED, Report, Result
from gpulaunch.trial.terms import Terms

MESSAGE = """\
User: arn:aws:sts::123456789012:assumed-role/Staff/ann@corp.example is not authorized (Forbidden).
ann, in account 5123456789012345, with LTAI5tExampleKeyId and AKIAIOSFODNN7EXAMPLE
cannot reach 203.0.113.9, 2001:db8::7, ip-10-0-3-4 or i-0123456789abcdef0 through gate.corp.example
there is no bucket called corp-models; cannot list s3://corp-models/ann/runs: hunter2-hunter2
acs:ram::5123456789012345:role/trainer; the role trainer; wJalr/XUtnFEMI+K7MDENGbPx
g6.xlarge in us-east-1a at $0.35/h, driver 570.86.15, at 12:30:05: InsufficientInstanceCapacity"""


def test_it_has_the_cause_and_nothing_of_the_account(project, monkeypatch):
    monkeypatch.setenv("MINE", "hunter2-hunter2")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wJalr/XUtnFEMI+K7MDENGbPx")
    chosen = {"checkpoint_store": "s3://corp-models/ann/runs", "secret": ("MINE",)}
    chosen |= {"jump_host": "me@gate.corp.example:22", "role": "trainer"}
    report = Report(Terms.of("aws", chosen, chosen), project / "report.txt")
    report.hide("account", ["ann"])
    report.results.append(Result("login", FAILED, MESSAGE))
    report.messages += [MESSAGE, f"see {project}/log"]
    report.write(is_whole=True)

    text = report.path.read_text()
    private = "123456789 ann, ann@ Staff corp LTAI AKIA 203.0 db8 10-0 abcdef hunter trainer wJalr"
    assert [word for word in [*private.split(), str(project)] if word in text] == []
    assert text.count(MESSAGE.splitlines()[-1]) == text.count("is not authorized (Forbidden)") == 2
    assert "cannot reach <address>, <address>, <address> or <id> through <host>" in text


def test_a_check_that_no_machine_answered_has_failed():
    [result] = steps.take({"EFA": lambda: steps._judged([])})
    assert result == Result("EFA", FAILED, "not all machines could be asked", result.seconds)

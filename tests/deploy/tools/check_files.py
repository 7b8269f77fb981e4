"""The deployment files, given to the real tools. Run it with scripts/check-deploy."""

import json
import subprocess

import pytest
import yaml

from tests.deploy.files import ALERTS, ROOT, alert_rules, dashboard_queries

MARKER = "DW_V2_CURRENT_COMPATIBILITY"
HANDOFF_SECONDS = 10


def run(*command):
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_compose_has_two_waves_and_a_queue_that_can_scale_and_binds_only_loopback(monkeypatch):
    for name in ("POSTGRES_PASSWORD", "REDIS_PASSWORD"):
        monkeypatch.setenv(name, "a-password-for-this-test")
    services = json.loads(run("docker-compose", "config", "--format", "json"))["services"]
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert "noeviction" in services["redis"]["command"]
    for wave in ("blue", "green"):
        assert services[wave]["environment"][MARKER] == services[wave]["build"]["args"]["MARKER"]
        assert services[wave]["environment"][MARKER] == wave
    assert not {"ports", "container_name"} & services["labels"].keys()


@pytest.fixture(scope="module")
def cluster():
    objects = yaml.safe_load_all(run("kubectl", "kustomize", "deploy/kubernetes"))
    return {(one["kind"], one["metadata"]["name"]): one for one in objects}


def container_of(owner):
    [container] = owner["spec"]["template"]["spec"]["containers"]
    return container, {variable["name"]: variable["value"] for variable in container["env"]}


@pytest.mark.parametrize("queue", ["default", "labels"])
@pytest.mark.parametrize("wave", ["blue", "green"])
def test_each_deployment_has_its_own_scaler_and_budget(cluster, queue, wave):
    name = f"driftway-{queue}-{wave}"
    deployment, scaler = cluster["Deployment", name]["spec"], cluster["ScaledObject", name]["spec"]
    container, env = container_of(cluster["Deployment", name])
    assert (env["DW_QUEUES"], env[MARKER], container["image"]) == (queue, wave, f"shop:{wave}")
    grace = deployment["template"]["spec"]["terminationGracePeriodSeconds"]
    assert grace == int(env["DW_DRAIN"]) + HANDOFF_SECONDS
    assert env["DW_HTTP"].endswith(f":{container['ports'][0]['containerPort']}")

    [trigger] = scaler["triggers"]
    assert trigger["metadata"]["query"].endswith(f"demand('{queue}', '{wave}')")
    assert scaler["scaleTargetRef"]["name"] == name
    assert scaler["minReplicaCount"] == (wave == "green")
    assert trigger["metadata"]["targetQueryValue"] == env["DW_THREAD_SLOTS"]
    assert env["DW_THREAD_SLOTS"] == {"default": "64", "labels": "4"}[queue]
    assert scaler["fallback"]["replicas"] >= 1
    login = cluster["TriggerAuthentication", trigger["authenticationRef"]["name"]]
    [secret] = login["spec"]["secretTargetRef"]
    assert secret["name"] not in [source["secretRef"]["name"] for source in container["envFrom"]]

    selector = deployment["selector"]
    assert cluster["PodDisruptionBudget", name]["spec"]["selector"] == selector
    assert selected_by(cluster, selector) == [name]


def selected_by(cluster, selector):
    return [
        name
        for (kind, name), one in cluster.items()
        if kind == "Deployment"
        and selector["matchLabels"].items() <= one["spec"]["template"]["metadata"]["labels"].items()
    ]


@pytest.mark.parametrize("job", ["migrate", "check"])
def test_a_waves_jobs_run_its_own_build(cluster, job):
    container, env = container_of(cluster["Job", f"driftway-{job}-green"])
    assert (container["image"], env[MARKER]) == ("shop:green", "green")


def test_the_dashboards_queries_parse(tmp_path):
    queries = [query.replace("$__rate_interval", "5m") for query in dashboard_queries()]
    rules = [{"record": f"panel_{n}", "expr": query} for n, query in enumerate(queries)]
    file = tmp_path / "panels.yml"
    file.write_text(yaml.safe_dump({"groups": [{"name": "panels", "rules": rules}]}))
    run("promtool", "check", "rules", file, ALERTS)


QUEUE = 'queue="q", marker="m"'
SERIES = {  # Each series' name and labels, its values when all is well, and when the alert fires.
    "DriftwayBlockedRuns": [("blocked_runs", QUEUE, "0+0x30", "1+0x30")],
    "DriftwayUnservedWork": [("unserved", QUEUE, "0+0x30", "1+0x30")],
    "DriftwayOldBacklog": [("backlog_age_seconds", QUEUE, "5+0x30", "0+60x30")],
    "DriftwayPostgresDown": [("postgres_up", "", "1+0x30", "0+0x30")],
    "DriftwayRedisDown": [("redis_up", "", "1+0x30", "0+0x30")],
    "DriftwayProcessNotReady": [("process_ready", "", "1+0x30", "0+0x30")],
    "DriftwayNamespaceNotScraped": [("process_ready", "", "1+0x30", "1+0x5 _x25")],
    "DriftwayNoMetrics": [("process_ready", "", "1+0x30", "_x30")],
    "DriftwayActivityRetries": [
        ("activity_retries_total", 'activity="a"', "0+1x30", "0+50x30"),
        ("activity_seconds_count", 'activity="a"', "0+10000x30", "0+100x30"),
    ],
    "DriftwaySlowTurns": [
        ("turn_seconds_bucket", 'le="1.0"', "0+100000x30", "0+50x30"),
        ("turn_seconds_bucket", 'le="2.5"', "0+100000x30", "0+100x30"),
        ("turn_seconds_bucket", 'le="+Inf"', "0+100000x30", "0+100x30"),
    ],
}
SHOP = 'namespace="prod", dw_namespace="shop"'
NEIGHBOURS = ['namespace="prod", dw_namespace="mail"', 'namespace="test", dw_namespace="shop"']


@pytest.mark.parametrize("alert", [rule["alert"] for rule in alert_rules()])
def test_an_alert_fires_only_for_the_faulty_namespace(tmp_path, alert):
    # This alert is for when there are no metrics at all, so it has no namespace.
    overall = alert == "DriftwayNoMetrics"

    def case(faulty):
        spaces = {SHOP: faulty} | dict.fromkeys([] if overall else NEIGHBOURS, False)
        firing = f'ALERTS{{alertname="{alert}", alertstate="firing"}}'
        expected = {"labels": "{}" if overall else f"{{{SHOP}}}", "value": 1}
        return {
            "interval": "1m",
            "input_series": [
                {"series": f"driftway_{name}{{{space}, {labels}}}", "values": bad if ill else good}
                for space, ill in spaces.items()
                for name, labels, good, bad in SERIES[alert]
            ],
            "promql_expr_test": [
                {
                    "expr": f"count by (namespace, dw_namespace) ({firing})",
                    "eval_time": "25m",
                    "exp_samples": [expected] if faulty else [],
                }
            ],
        }

    file = tmp_path / "cases.yml"
    tests = [case(False), case(True)]
    file.write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": tests}))
    run("promtool", "test", "rules", file)

"""Who may use a server: web pages, rebound names, and the holders of a key file."""

import stat

import pytest

from paceline import cli
from paceline.config import ConfigError, EngineConfig
from paceline.server.settings import ServerConfig

COMPLETE = "/v1/completions", {"prompt": "hi", "max_tokens": 1}


def port_of(server):
    return server.url.rpartition(":")[2]


@pytest.mark.parametrize("origin", ["https://page.example", "null", "http://localhost:3000"])
def test_a_web_page_cannot_make_a_keyless_server_act(server, origin):
    headers = {"Origin": origin, "Content-Type": "text/plain"}  # a browser sends this with no preflight
    status, body, _ = server.fetch(*COMPLETE, headers)
    assert (status, server.fetch("/reset_prefix_cache", b"", headers)[0]) == (403, 403)
    assert "--allowed-origins" in body["error"]["message"]
    assert not server.loop.added and not server.loop.calls


def test_an_allowed_origin_and_the_servers_own_are_served(start_server):
    server = start_server(allowed_origins=["https://app.example"])
    behind_a_proxy = {"Origin": "https://ui.example", "Sec-Fetch-Site": "same-origin"}
    for headers in ({"Origin": "https://app.example"}, {"Origin": server.url}, behind_a_proxy):
        assert server.fetch(*COMPLETE, headers)[0] == 200
    assert server.fetch(*COMPLETE, behind_a_proxy | {"Sec-Fetch-Site": "cross-site"})[0] == 403
    assert start_server(allowed_origins=["*"]).fetch(*COMPLETE, {"Origin": "https://any.example"})[0] == 200


def test_a_rebound_name_is_refused_on_any_port_and_address(server, start_server):
    exposed = start_server(host="0.0.0.0")  # a setting only, as in a container: tests listen on loopback
    for each in (server, exposed):
        for host in (
            f"page.example:{port_of(each)}",
            "page.example:9000",
            "page.example",
            "PAGE.example.:80",
        ):
            # A page may set all of these.
            headers = {
                "Host": host,
                "X-Forwarded-For": "10.0.0.2",
                "User-Agent": "curl",
                "Accept-Language": "",
            }
            for path in ("/metrics", "/v1/models", "/version", "/v1/responses/resp_1"):
                status, body, _ = each.fetch(path, headers=headers)
                assert status == 403 and "--allowed-hosts" in body["error"]["message"]
            assert each.fetch(*COMPLETE, {"Host": host, "Origin": f"http://{host}"})[0] == 403


def test_programs_read_a_keyless_server_under_any_name(server, start_server):
    exposed, named = start_server(host="0.0.0.0"), {"Host": "gpu1.corp.example:8000"}
    node = {"User-Agent": "node", "Accept-Language": "*", "Sec-Fetch-Mode": "cors"}
    for client in ({"User-Agent": "Prometheus/3.5.0"}, {"User-Agent": "OpenAI/Python 2.8.1"}, node):
        for path in ("/metrics", "/v1/models"):
            assert exposed.fetch(path, headers=named | client)[0] == 200
            assert server.fetch(path, headers=named | client | {"X-Forwarded-For": "10.0.0.2"})[0] == 200
            assert server.fetch(path, headers=named | client)[0] == 403  # loopback, and through no proxy
    assert exposed.fetch("/metrics", headers=named | {"User-Agent": "Mozilla/5.0 (X11; Linux)"})[0] == 403


def test_private_names_listed_ones_and_key_holders_pass_the_check_on_host(server, start_server):
    names = (
        "localhost",
        "[::1]",
        "10.0.0.2",
        "workstation",
        "host.docker.internal",
        "llm.ml.svc.cluster.local",
    )
    for name in names:
        assert server.fetch("/v1/models", headers={"Host": f"{name}:9000"})[0] == 200
    assert server.fetch("/v1/models", headers={"Host": "[:port"})[0] == 400
    proxied = {"Host": "llm.example"}
    assert server.fetch(*COMPLETE, proxied)[0] == server.fetch("/health", headers=proxied)[0] == 200
    for options in (dict(allowed_hosts=["LLM.example"]), dict(allowed_hosts=["*"]), dict(api_key=["k"])):
        headers = proxied | {"Authorization": "Bearer k"}
        assert start_server(**options).fetch("/v1/models", headers=headers)[0] == 200


def test_a_key_file_that_another_key_overrides_is_named_in_the_log(tmp_path, caplog):
    server = ServerConfig(api_key=["old"], api_key_file=str(tmp_path / "key.txt"))
    assert cli._apply_server_settings(EngineConfig(model="m"), server)[1].api_key == ["old"]
    assert "key.txt is accepted" in caplog.text


def test_a_key_file_is_created_once_and_only_its_owner_reads_it(tmp_path):
    from paceline.server.access import load_api_keys

    path = tmp_path / "key"
    (key,) = load_api_keys(path)
    assert load_api_keys(path) == [key] != load_api_keys(tmp_path / "another")
    assert (len(key) >= 32, stat.S_IMODE(path.stat().st_mode)) == (True, 0o600)
    path.write_text("\ufeffone \r\n\r\n# team B\r\n#revoked\r\ntwo#2  # Bob's\r\n")
    assert load_api_keys(path) == ["one", "two#2"]
    path.write_text("\n")
    with pytest.raises(ConfigError, match="holds no key"):
        load_api_keys(path)
    with pytest.raises(ConfigError, match="absent/key cannot be created"):
        load_api_keys(tmp_path / "absent/key")

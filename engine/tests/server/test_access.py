"""Who may use a server: web pages, rebound names, and the holders of a key file."""

import stat

import pytest

from paceline.config import ConfigError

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


def test_a_name_rebound_to_loopback_is_refused(server):
    rebound = f"page.example:{port_of(server)}"
    assert server.fetch("/metrics", headers={"Host": rebound})[0] == 403
    # Through a forwarded port the host names another port, but a POST still carries its origin.
    for host in (rebound, "page.example:9000"):
        assert server.fetch(*COMPLETE, {"Host": host, "Origin": f"http://{host}"})[0] == 403


def test_local_names_proxies_and_key_holders_pass_the_check_on_host(server, start_server):
    names = ("localhost", "[::1]", "10.0.0.2", "workstation", "host.docker.internal")
    for host in (*(f"{name}:{port_of(server)}" for name in names), "proxy.example"):
        assert server.fetch("/v1/models", headers={"Host": host})[0] == 200
    assert server.fetch("/v1/models", headers={"Host": "[:port"})[0] == 400
    keyed = start_server(api_key=["k"])
    headers = {"Host": f"alias.example:{port_of(keyed)}", "Authorization": "Bearer k"}
    assert keyed.fetch("/v1/models", headers=headers)[0] == 200


def test_a_key_file_is_created_once_and_only_its_owner_reads_it(tmp_path):
    from paceline.server.access import load_api_keys

    path = tmp_path / "key"
    (key,) = load_api_keys(path)
    assert load_api_keys(path) == [key] != load_api_keys(tmp_path / "another")
    assert (len(key) >= 32, stat.S_IMODE(path.stat().st_mode)) == (True, 0o600)
    path.write_text("\ufeffone \r\n\r\ntwo\r\n")
    assert load_api_keys(path) == ["one", "two"]
    path.write_text("\n")
    with pytest.raises(ConfigError, match="holds no key"):
        load_api_keys(path)
    with pytest.raises(ConfigError, match="absent/key cannot be created"):
        load_api_keys(tmp_path / "absent/key")

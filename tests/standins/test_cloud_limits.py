import httpx

from tests.standins.cloud_limits import CloudLimits, Limit
from tests.standins.google_auth import JsonServer


def test_a_limit_holds_over_any_minute():
    limit = Limit(5)
    assert [limit.take(count, at) for count, at in [(2, 0), (3, 50), (1, 59), (3, 59), (2, 60)]] == [
        0,
        0,
        1,
        51,
        0,
    ]
    assert (limit.busiest_minute, limit.refused) == (5, 4)


async def test_requests_and_log_lines_past_their_limits_get_429_and_are_not_forwarded():
    with JsonServer() as server:
        cloud = CloudLimits(f"{server.url}/api")
        await cloud.start()
        async with httpx.AsyncClient(base_url=cloud.url, trust_env=False) as client:
            cloud.requests.per_minute = 2
            replies = [await client.get("/hello") for _ in range(3)]
            replies += [await client.post("/logs/", json=[{}] * count) for count in (499, 2, 1)]
        await cloud.stop()
    assert [reply.status_code for reply in replies] == [404, 404, 429, 404, 429, 404]
    assert 0 < int(replies[2].headers["Retry-After"]) <= 60
    assert len(server.requests) == 4

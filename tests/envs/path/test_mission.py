import os
from pathlib import Path

import pytest
from lxml import etree

from envs.path.fake_malmo_server import FakeMalmoServer, VirtualClock
from ridgeline.common.course import DEFAULT_COURSE, parse_course
from ridgeline.envs.path.malmo.backend import build_mission_xml
from ridgeline.envs.path.malmo.client import MalmoClient

SCHEMA_DIRECTORY = os.environ.get("MALMO_SCHEMAS")


@pytest.fixture
def client():
    with FakeMalmoServer(VirtualClock()) as server:
        client = MalmoClient(server.address, reply_timeout=30)
        yield client
        client.close()


@pytest.mark.skipif(
    not SCHEMA_DIRECTORY, reason="MALMO_SCHEMAS is not set to Malmo's Schemas directory"
)
@pytest.mark.parametrize(
    ("course", "pitch"), [(DEFAULT_COURSE, -45), ("2", 0), ("1,L1", 90), ("500,R500", -1e-7)]
)
def test_mission_xml_validates_against_malmo_schemas(client, course, pitch):
    xml = build_mission_xml(parse_course(course), pitch)
    client.prepare_mission(xml)
    for name, document in (("Mission", xml), ("MissionInit", etree.tostring(client.xml))):
        schema = etree.XMLSchema(file=str(Path(SCHEMA_DIRECTORY) / f"{name}.xsd"))
        schema.assertValid(etree.fromstring(document))


def test_fake_server_rejects_misordered_elements(client):
    mission = etree.fromstring(build_mission_xml(parse_course(DEFAULT_COURSE), -45))
    mission.append(mission[0])
    client.prepare_mission(etree.tostring(mission, encoding="unicode"))
    assert not client.request_mission()
    client.prepare_mission(build_mission_xml(parse_course(DEFAULT_COURSE), -45))
    assert client.request_mission()

"""The daemon's three ports, and its clients.

methods.py       the table of methods. Start here
dispatch.py      carries a method out, for every port
server.py        the control socket; wire.py has its frames
http_port.py     the HTTP port; prometheus.py has its metrics
text_port/       the text port
calls.py         the clients' methods, which client.py and async_client.py share
"""

"""Servers, clients and installers that the tests share."""

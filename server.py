"""The web role: `python server.py [--config FILE]`, or `gunicorn server:app`."""

from llm_server.cli.roles import web

if __name__ == "__main__":
    web()
else:
    from llm_server.app import create_app
    from llm_server.runtime import logs
    from llm_server.settings.live import LiveSettings
    from llm_server.settings.loading import Source

    _settings = LiveSettings(Source.find())
    logs.configure(_settings.current.log_format)
    app = create_app(_settings)

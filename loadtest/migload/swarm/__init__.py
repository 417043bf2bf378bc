"""The Locust side of a run. Importing its modules lets gevent patch the standard library."""

"""The state of an emulated GPU as plain data: its session, its launches and its graphs."""

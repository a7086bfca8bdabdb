"""Watch the steps that a driver makes: their time and their memory."""

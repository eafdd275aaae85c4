"""One child process: how it is started, spoken to, watched and ended."""

"""What a running site holds and is asked: shots that wait, lessons in progress and corrections."""

"""With --workers, each of several processes has all the models, and answers whole calls.

Dispatcher to worker            Worker to dispatcher
start    the settings           ready     the models' cards
call     a request              part      of a streamed reply
cancel   its client has left    done      the reply, or the refusal, or neither
                                note, batch
"""
